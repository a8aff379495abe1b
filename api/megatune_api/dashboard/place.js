// What a page remembers for the Back button: one object for each entry of the tab's history.

const places = new Map();

history.scrollRestoration = "manual"; // the browser would scroll before the page's content has come

export function currentPlace() {
  if (!places.has(history.state)) {
    history.replaceState(performance.timeOrigin + performance.now(), "");
    places.set(history.state, { scroll: 0 });
  }
  return places.get(history.state);
}

/** The part of the address after the `?`. It outlasts a reload, and can be shared. */
export const currentQuery = () => Object.fromEntries(new URLSearchParams(location.hash.split("?")[1]));

export function replaceQuery(values) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value));
  const path = location.hash.split("?")[0] || "#/";
  history.replaceState(history.state, "", query.size ? `${path}?${query}` : path);
}
