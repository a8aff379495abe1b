"""From a checkpoint to what is shipped: a merged model, a GGUF file, or a repository on the hub."""
