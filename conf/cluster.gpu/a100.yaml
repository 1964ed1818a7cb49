# SXM with 80 GB, in machines of eight with NVLink, and 200 Gb/s of InfiniBand for each
name: A100
memory: 85.0e9
bf16_flops: 312e12
fp32_flops: 19.5e12
memory_bandwidth: 2.04e12
per_machine: 8
link_bandwidth: 300e9
network_bandwidth: 25e9
