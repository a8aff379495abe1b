// The API key. It is kept for this tab alone unless the user asks for more. Signing out ends it in every tab.

const NAME = "megatune-key";
const ELSEWHERE = "You were signed out in another tab.";
const otherTabs = new BroadcastChannel(NAME);

const storedKey = () => sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME);
let session = { key: storedKey() };

export const apiKey = () => session.key;

/** `{ key, project }`. It is replaced whenever the key changes, and `main.js` then fills in the project. */
export const currentSession = () => session;

export function signIn(key, { remember }) {
  (remember ? localStorage : sessionStorage).setItem(NAME, key);
  followStorage();
}

export function signOut() {
  otherTabs.postMessage("signed out");
  forgetKeys();
}

/** The service has refused `key`. */
export function dropKey(key) {
  for (const storage of [sessionStorage, localStorage]) {
    if (storage.getItem(NAME) === key) storage.removeItem(NAME);
  }
  followStorage("The service no longer accepts your key.");
}

function forgetKeys(reason) {
  sessionStorage.removeItem(NAME);
  localStorage.removeItem(NAME);
  followStorage(reason);
}

function followStorage(reason) {
  if (storedKey() === session.key) return;
  session = { key: storedKey() };
  dispatchEvent(new CustomEvent("sessionchange", { detail: reason }));
}

otherTabs.addEventListener("message", () => forgetKeys(ELSEWHERE));
addEventListener("storage", () => followStorage(ELSEWHERE));
