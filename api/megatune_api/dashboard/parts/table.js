import { html, nothing, repeat } from "../html.js";

/**
 * `columns` maps each heading to what a row shows under it, and the first names the row. On a phone each row
 * becomes a block in which every value has its heading beside it.
 */
export function table(rows, columns) {
  const [[, nameOf], ...others] = Object.entries(columns);
  const cell = ([heading, valueOf], row) =>
    html`<td data-heading=${heading}><div>${valueOf(row) ?? nothing}</div></td>`;
  return html`
    <table class="stacks">
      <thead>
        <tr>
          ${Object.keys(columns).map((heading) => html`<th>${heading}</th>`)}
        </tr>
      </thead>
      <tbody>
        ${repeat(
          rows,
          (row, index) => row.id ?? index,
          (row) =>
            html`<tr>
              <th scope="row">${nameOf(row)}</th>
              ${others.map((column) => cell(column, row))}
            </tr>`,
        )}
      </tbody>
    </table>
  `;
}
