import { FILES, get } from "../api.js";

/** The project's models and uploaded files, for a form to offer. The form works before they have come. */
export function suggested(page, redraw) {
  const found = { models: [], files: [] };
  const load = async () => {
    const [models, files] = await Promise.all([get("models"), get(FILES, { purpose: "fine-tune" })]);
    found.models = models.data.map(({ id }) => id);
    found.files = files.data.filter(({ status }) => status !== "error");
    redraw();
  };
  page.poll(load, { once: true });
  return found;
}
