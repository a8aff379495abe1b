"""Model graders whose judge is named `judge`."""

from megatune_engine.graders import Completion, parse_grader

ASKED = [{"role": "user", "content": "{{sample.output_text}}"}]
SCORE = {"type": "score_model", "model": "judge", "input": ASKED}
LABEL = SCORE | {"type": "label_model", "labels": ["good", "bad"], "passing_labels": ["good"]}


def grader_of(config):
    return parse_grader(config, allow_python=False)


def graded(config, replies, context):
    return grader_of(config).grade([Completion.of_text({}, reply) for reply in replies], context)
