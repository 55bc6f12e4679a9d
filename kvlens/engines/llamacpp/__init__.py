"""GGUF files: reading their headers, which needs no extra, and running them in llama.cpp itself."""
