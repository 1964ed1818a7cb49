# An H100 with more and faster memory
defaults:
  - h100
name: H200
memory: 150.0e9
memory_bandwidth: 4.8e12
