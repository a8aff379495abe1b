import { html, nothing, render } from "../html.js";
import { currentSession, signOut } from "../session.js";
import { switchTheme, theme } from "../theme.js";

const SECTIONS = {
  "#/": "Jobs",
  "#/evaluations": "Evaluations",
  "#/exports": "Exports",
  "#/files": "Files",
  "#/workers": "Workers",
  "#/new": "New job",
};

export function showTopBar() {
  const { key, project } = currentSession();
  const section = Object.keys(SECTIONS).findLast((href) => location.hash.startsWith(href)) ?? "#/";
  const link = ([href, text]) =>
    html`<a href=${href} aria-current=${href === section ? "page" : nothing}>${text}</a>`;
  const themeLabel = `Switch to the ${theme() === "dark" ? "light" : "dark"} theme`;
  render(
    html`
      <a class="brand" href="#/"
        ><img src="dashboard/icon.svg" alt="" width="26" height="26" /><span>MegaTune</span></a
      >
      ${key ? html`<nav>${Object.entries(SECTIONS).map(link)}</nav>` : nothing}
      <span class="project" title=${project ?? nothing}>${project && html`Project <b>${project}</b>`}</span>
      <div class="actions">
        <button class="quiet" aria-label=${themeLabel} title=${themeLabel} @click=${switchTheme}>
          <svg viewBox="0 0 16 16" width="16" height="16" aria-hidden="true">
            <circle cx="8" cy="8" r="6.5" fill="none" stroke="currentColor" stroke-width="1.5" />
            <path d="M8 1.5a6.5 6.5 0 0 1 0 13z" fill="currentColor" />
          </svg>
        </button>
        ${key ? html`<button class="quiet" @click=${signOut}>Sign out</button>` : nothing}
      </div>
    `,
    document.getElementById("top-bar"),
  );
}

addEventListener("themechange", showTopBar);
