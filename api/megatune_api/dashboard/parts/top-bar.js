import { html, nothing, render } from "../html.js";
import { apiKey, signOut } from "../session.js";
import { switchTheme, theme } from "../theme.js";

export function showTopBar() {
  const section = ["#/workers", "#/new"].includes(location.hash) ? location.hash : "#/";
  const link = (href, text) =>
    html`<a href=${href} aria-current=${href === section ? "page" : nothing}>${text}</a>`;
  const themeLabel = `Switch to the ${theme() === "dark" ? "light" : "dark"} theme`;
  const signedIn = Boolean(apiKey());
  render(
    html`
      <a class="brand" href="#/"><img src="dashboard/icon.svg" alt="" width="26" height="26" />MegaTune</a>
      ${signedIn ? html`<nav>${link("#/", "Jobs")}${link("#/workers", "Workers")}${link("#/new", "New job")}</nav>` : nothing}
      <div class="actions">
        <button class="quiet" aria-label=${themeLabel} title=${themeLabel} @click=${switchTheme}>
          <svg viewBox="0 0 16 16" width="16" height="16" aria-hidden="true">
            <circle cx="8" cy="8" r="6.5" fill="none" stroke="currentColor" stroke-width="1.5" />
            <path d="M8 1.5a6.5 6.5 0 0 1 0 13z" fill="currentColor" />
          </svg>
        </button>
        ${signedIn ? html`<button class="quiet" @click=${() => signOut()}>Sign out</button>` : nothing}
      </div>
    `,
    document.getElementById("top-bar"),
  );
}

addEventListener("themechange", showTopBar);
