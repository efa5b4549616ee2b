"""What makes a result a page: in a file, or in a notebook."""

from html import escape

from liverange.ir.files import PathLike, write_text

_FRAME_STYLE = "width:100%;height:760px;border:1px solid #8884;border-radius:6px;resize:vertical"


class HtmlReport:
    def write_html(self, path: PathLike) -> None:
        """Write the report as one page that works offline."""
        write_text(path, _html(self))

    def _repr_html_(self) -> str:
        """In a frame of its own, so that the page and the notebook cannot touch each other."""
        return (
            f'<iframe title="liverange report" sandbox="allow-scripts" style="{_FRAME_STYLE}" '
            f'srcdoc="{escape(_html(self))}"></iframe>'
        )


def _html(result: HtmlReport) -> str:
    from liverange.report.html.pages import page_of
    from liverange.report.html.render import render

    return render(page_of(result), str(result))
