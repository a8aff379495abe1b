// The API key. It is kept for this tab alone unless the user asks for more.

const NAME = "megatune-key";

export const apiKey = () => sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME);

export function signIn(key, { remember }) {
  (remember ? localStorage : sessionStorage).setItem(NAME, key);
  dispatchEvent(new CustomEvent("sessionchange"));
}

export function signOut(reason) {
  sessionStorage.removeItem(NAME);
  localStorage.removeItem(NAME);
  dispatchEvent(new CustomEvent("sessionchange", { detail: reason }));
}
