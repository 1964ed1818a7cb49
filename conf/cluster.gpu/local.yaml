# This machine. What is 0 or missing here is measured.
measure: true
matmul_efficiency: 0
attention_efficiency: 0
latency: 0
block_seconds: 0
network_bandwidth: 25e9  # one machine cannot measure this
