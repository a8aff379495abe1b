# Teaches a small model to answer like a pirate:
#
#     megatune train examples/pirate.yaml --output demo-model
#
# Paths are relative to this file, and flags override it. Both data files are model-written.
model: HuggingFaceTB/SmolLM2-135M-Instruct
training_file: pirate_train.jsonl
validation_file: pirate_valid.jsonl
suffix: pirate
seed: 1
hyperparameters:
  n_epochs: 2
  batch_size: 4
  learning_rate: 2e-4
  eval_interval: 5
  eval_samples: 2
