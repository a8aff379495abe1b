// Fields that more than one form has.

import * as kinds from "./kinds.js";

const REPLY_AND_ANSWER = { input: "{{sample.output_text}}", reference: "{{item.answer}}" };
const GRADERS = {
  "Exact match": { type: "string_check", name: "exact", operation: "eq", ...REPLY_AND_ANSWER },
  Similarity: { type: "text_similarity", name: "similar", evaluation_metric: "rouge_l", ...REPLY_AND_ANSWER },
  Maths: { type: "math_answer", name: "correct", reference: "{{item.answer}}" },
  Judge: {
    type: "label_model",
    name: "judge",
    model: "HuggingFaceTB/SmolLM2-360M-Instruct",
    input: [
      { role: "user", content: "Reference: {{item.answer}}\nAnswer: {{sample.output_text}}\nDo they agree?" },
    ],
    labels: ["agree", "disagree"],
    passing_labels: ["agree"],
  },
  Python: {
    type: "python",
    name: "own",
    source: 'def grade(sample, item):\n    return float(item["answer"] in sample["output_text"])\n',
  },
};

export const GRADER = { name: "grader", label: "Grader", kind: kinds.object, examples: GRADERS };
export const FIRST_GRADER = kinds.object.write(GRADERS["Exact match"]);
export const PRIORITY = {
  name: "priority",
  label: "Priority",
  kind: kinds.whole,
  placeholder: "0",
  hint: "Higher starts first.",
};
