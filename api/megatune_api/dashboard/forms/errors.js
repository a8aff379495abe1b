// A form's errors, each under the name of the place where it is shown.

import { fieldPath, reworded } from "./wording.js";

export const WHOLE_FORM = "form";

export class FormErrors extends Map {
  #labels;

  /** `labels` are by the API's names, for the service's errors. */
  constructor(labels) {
    super();
    this.#labels = labels;
  }

  /** Note one of the service's errors at `place`, in the form's words. */
  report(place, error) {
    this.set(place, reworded(error, this.#labels));
  }

  /** The user has changed `name`, so its error is out of date, as is that of anything that it is part of. */
  clearAround(name) {
    for (const steps = name.split("."); steps.length; steps.pop()) this.delete(steps.join("."));
    this.delete(WHOLE_FORM);
  }
}

/** The nearest place in the form's `element` to the API's `param`: `grader.input` is the grader's. */
export function placeOf(param, element) {
  const places = [...element.querySelectorAll(".place")].map((place) => place.dataset.names.split(" "));
  for (const steps = fieldPath(param); steps.length; steps.pop()) {
    const names = places.find((names) => names.includes(steps.join(".")));
    if (names) return names[0];
  }
  return WHOLE_FORM;
}

export function showFirstError(element) {
  const places = [...element.querySelectorAll(".place:has(> .mistake)")];
  for (const place of places) place.closest("details")?.setAttribute("open", "");
  places[0]?.querySelector("input, select, textarea").focus({ preventScroll: true });
  places[0]?.querySelector(":scope > .mistake").scrollIntoView({ block: "center" });
}
