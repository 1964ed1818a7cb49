"""What is computed: plain single-device PyTorch, the reference for every layout."""
