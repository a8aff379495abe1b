// Every page is drawn with lit-html. It sets interpolated values as text, so what users wrote is never markup,
// and it updates in place, so focus and selections survive each refresh.
export { html, nothing, render } from "./vendor/lit-html/lit-html.js";
// `.value=${live(text)}` also overwrites what has been typed since the last drawing.
export { live } from "./vendor/lit-html/directives/live.js";
// `repeat(items, keyOf, draw)` keeps each item's elements, and so the focus, when a list shifts.
export { repeat } from "./vendor/lit-html/directives/repeat.js";
