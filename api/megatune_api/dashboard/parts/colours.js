// The theme's colours for telling things apart. After the last, they start again.

const COLOURS = 8;

export const seriesColour = (index) => `--series-${index % COLOURS}`;

/** For a `style`: the rules for legends, bars and letters all paint with `--colour`. */
export const colourStyle = (index) => `--colour: var(${seriesColour(index)})`;
