import { FILES, get } from "../api.js";

/** The project's models and uploaded files, for a form to offer. The form works before they have come. */
export function suggested(page, draft, redraw) {
  const found = { models: [], files: [] };
  let fetchedFor;
  page.poll(async () => {
    const chosen = draft.files.map(({ id }) => id).join(); // an upload adds to the files
    if (chosen === fetchedFor) return;
    if (fetchedFor === undefined) found.models = (await get("models")).data.map(({ id }) => id);
    const files = await get(FILES, { purpose: "fine-tune" });
    found.files = files.data.filter(({ status }) => status !== "error");
    fetchedFor = chosen;
    redraw();
  });
  return found;
}
