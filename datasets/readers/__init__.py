"""Users' files as data. `read_data` gives tensors, and `read_texts` a language model's examples."""
