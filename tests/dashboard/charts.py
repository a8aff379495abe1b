"""Curves to look at, and ways of looking at a canvas."""

from megatune_core.db.tables import Job
from megatune_core.jobs.results import curves
from megatune_engine.reports import Metrics

_HEIGHTS = """(canvas, [series, share]) => {
    const colour = getComputedStyle(canvas).getPropertyValue(`--series-${series}`).trim();
    const wanted = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
    const area = canvas.parentElement.querySelector(".u-over");
    const x = area.offsetLeft + Math.round(area.offsetWidth * share);
    const { data } = canvas.getContext("2d").getImageData(x, area.offsetTop, 1, area.offsetHeight);
    const isBold = (y) => data[4 * y + 3] > 200 && wanted.every((part, i) => Math.abs(data[4 * y + i] - part) < 8);
    return [...Array(area.offsetHeight).keys()].filter(isBold).map((y) => 1 - y / area.offsetHeight);
}"""


def job_with_curve(service, project, rows):
    job_id = project.train(max_steps=1)["id"]
    with service.db.write() as session:
        curves.rewind(session, session.get_one(Job, job_id), None)
    append_to_curve(service, job_id, rows)
    return job_id


def append_to_curve(service, job_id, rows):
    with service.db.write() as session:
        job = session.get_one(Job, job_id)
        numbered = enumerate(rows, start=job.step + 1)
        curves.record(session, job, [Metrics(step, values, 0) for step, values in numbered])


def picture(chart):
    return chart.locator("canvas").evaluate("canvas => canvas.toDataURL()")


def heights(chart, series, share=0.5):
    """Where a line's colour is painted at that share of the width, from 0 at the bottom to 1 at the top."""
    return chart.locator("canvas").evaluate(_HEIGHTS, [series, share])


def point_at(chart, share):
    plot = chart.locator(".u-over")
    plot.hover(position={"x": plot.bounding_box()["width"] * share, "y": 50})
