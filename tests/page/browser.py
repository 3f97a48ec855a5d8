"""Reads a page that is open in a browser."""

EDITOR = """
window.posted = [];
window.acquireVsCodeApi = () => ({
    postMessage: (message) => posted.push(message),
    getState: () => JSON.parse(sessionStorage.state ?? "null"),
    setState: (state) => (sessionStorage.state = JSON.stringify(state)),
});
"""
"""What VS Code gives a panel."""


def names(page):
    return page.locator("[data-layer]").evaluate_all("rows => rows.map(row => row.dataset.layer)")


def chosen(page):
    return page.text_content("#layer h2")


def of_chart(page, box, expression):
    return page.locator(f"{box} canvas").evaluate(
        f"canvas => (chart => {expression})(Chart.getChart(canvas))"
    )


def plotted(page, box):
    points = "set.data.map(point => Array.isArray(point) ? point : [point.x, point.y])"
    return of_chart(page, box, f"Object.fromEntries(chart.data.datasets.map(set => [set.label, {points}]))")


def position_in(page, box, x, y):
    """Of a chart's point in the window, into which it is scrolled."""
    canvas = page.locator(f"{box} canvas")
    canvas.scroll_into_view_if_needed()
    pixels = f"[chart.scales.x.getPixelForValue({x}), chart.scales.y.getPixelForValue({y})]"
    (left, top), corner = of_chart(page, box, pixels), canvas.bounding_box()
    return corner["x"] + left, corner["y"] + top


def settle(page):
    """Scroll events and charts wait for the next frame."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
