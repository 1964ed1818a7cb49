"""Between our models and Hugging Face's, in both directions."""
