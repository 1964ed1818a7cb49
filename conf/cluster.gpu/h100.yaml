# SXM, in machines of eight with NVLink, and 400 Gb/s of InfiniBand for each
name: H100
memory: 85.0e9
bf16_flops: 989e12
fp32_flops: 67e12
fp8_flops: 1979e12
memory_bandwidth: 3.35e12
per_machine: 8
link_bandwidth: 450e9
network_bandwidth: 50e9
