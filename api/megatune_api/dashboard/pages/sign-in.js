import { tryKey } from "../api.js";
import { html } from "../html.js";
import { notice } from "../parts/messages.js";
import { signIn } from "../session.js";

const WRONG_KEY = "The service does not accept that key.";

export function signInPage(page, problem) {
  async function submit(event) {
    event.preventDefault();
    const { key: field, remember } = event.target.elements;
    const key = field.value.trim();
    try {
      if (!/^[ -~]+$/.test(key)) throw new Error(WRONG_KEY); // no header could carry it
      await tryKey(key);
      signIn(key, { remember: remember.checked });
    } catch (error) {
      signInPage(page, error.status === 401 ? WRONG_KEY : error.message);
    }
  }

  page.show(
    "Sign in",
    html`
      <form class="card sign-in" @submit=${submit}>
        <h1>Sign in</h1>
        <p class="muted">
          <code>megatune serve</code> says where its key is, and <code>megatune keys create</code> makes more.
        </p>
        <label class="field">API key<input name="key" type="password" required autocomplete="off" /></label>
        <label><input name="remember" type="checkbox" /> Stay signed in on this device</label>
        ${notice("error", problem)}
        <button class="primary">Sign in</button>
      </form>
    `,
  );
  document.querySelector("[name=key]")?.focus();
}
