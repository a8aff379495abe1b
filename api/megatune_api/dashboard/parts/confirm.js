import { html, render } from "../html.js";

/** Ask before something that cannot be undone. Resolves to whether the user agreed. */
export function confirmed({ title, text, verb }) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.ariaLabel = title;
  render(
    html`
      <h2>${title}</h2>
      <p>${text}</p>
      <div class="actions">
        <button autofocus @click=${() => dialog.close()}>Keep it</button>
        <button class="danger" @click=${() => dialog.close("yes")}>${verb}</button>
      </div>
    `,
    dialog,
  );
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    }),
  );
}
