#!/usr/bin/env bash
# Trains an intent classifier, compares it with its base model, and exports its best checkpoint for llama.cpp and Ollama.
#
#   examples/intent_classifier.sh [TRAIN.csv TEST.csv [MODEL [more flags for megatune train]]]
#
# The files have the columns text and category. The export needs MEGATUNE_LLAMA_CPP_DIR: see docs/serving.md.
set -euo pipefail
here=$(dirname "$0")
train=${1:-$here/intents_train.csv} test=${2:-$here/intents_test.csv} model=${3:-HuggingFaceTB/SmolLM2-135M-Instruct}
columns=(--column prompt=text --column completion=category)

job=$(megatune train "$train" --model "$model" "${columns[@]}" --epochs 10 \
  --validation-split 0.15 --early-stopping-patience 3 --set eval_interval=10 --json "${@:4}" | jq -r .id)

megatune eval "$test" --model "$model" --model "$job:best" "${columns[@]}" --max-new-tokens 16

megatune export "$job:best" --format gguf --output intent-model
