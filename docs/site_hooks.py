"""MkDocs hooks that let the same pages serve as plain Markdown and as a web site.

A page may link to a file outside docs/, such as `../examples/tuned.yaml`. That works in a clone,
but MkDocs knows only docs/. So each such file or folder gets a page of its own under
`repository/`, and the link is pointed there. The site also has to work on a hospital's closed
network, so a page that loads anything from another host fails the strict build.
"""

import logging
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
# The path of a relative Markdown link, without its anchor.
LINK_PATH = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")
REMOTE_RESOURCE = re.compile(
    r'<(?:script|img|iframe|link)\b[^>]*\b(?:src|href)="((?:https?:)?//[^"]*)"'
)
LANGUAGES = {".py": "python", ".yaml": "yaml", ".ipynb": "json"}

logger = logging.getLogger("mkdocs.hooks.fedkin")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each file outside docs/ that a link leads to, and point the links there."""
    pending: list[str] = []
    for file in files.documentation_pages():
        path = f"docs/{file.src_uri}"
        pending += _outside_targets(file.content_string, path)

    while pending:
        path = pending.pop()
        if files.get_file_from_path(_site_path(path)):
            continue
        markdown = _as_markdown(path)
        pending += _outside_targets(markdown, path)
        page = File.generated(
            config,
            _site_path(path),
            content=_redirect_links(markdown, path),
            inclusion=InclusionLevel.NOT_IN_NAV,
        )
        files.append(page)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point the links of one of the manual's own pages at their places in the site."""
    if page.file.generated_by:
        return markdown
    return _redirect_links(markdown, f"docs/{page.file.src_uri}")


def on_post_page(html: str, page: Page, **_: object) -> None:
    """Warn of each script, style or image that a page would load from another host."""
    for url in REMOTE_RESOURCE.findall(html):
        logger.warning("%s loads %s from another host.", page.file.src_uri, url)


def _resolve(link: str, path: str) -> str:
    """Return the path from the repository's root of a link in the page for `path`."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link))


def _is_outside(path: str) -> bool:
    return not path.startswith("docs/") and (ROOT / path).exists()


def _outside_targets(markdown: str, path: str) -> list[str]:
    targets = [_resolve(link, path) for link in LINK_PATH.findall(markdown)]
    return [target for target in targets if _is_outside(target)]


def _site_path(path: str) -> str:
    """Return the name by which MkDocs knows the page for a path of the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"repository/{path.removesuffix('.md')}.md"


def _redirect_links(markdown: str, path: str) -> str:
    """Rewrite the links in the page for `path`. A broken one is left for MkDocs to report."""
    folder = posixpath.dirname(_site_path(path)) or "."

    def redirect(match: re.Match[str]) -> str:
        target = _resolve(match.group(), path)
        if not (ROOT / target).exists():
            return match.group()
        return posixpath.relpath(_site_path(target), folder)

    return LINK_PATH.sub(redirect, markdown)


def _as_markdown(path: str) -> str:
    """Return a page that shows a file's text, or that lists a folder."""
    source = ROOT / path
    if source.is_dir():
        names = sorted(child.name for child in source.iterdir() if child.name[0] not in "._")
        items = [f"- [`{name}`]({source.name}/{name})" for name in names]
        return f"# {path}/\n\n" + "\n".join(items)
    text = source.read_text(encoding="utf-8")
    if source.suffix == ".md":
        return text
    language = LANGUAGES.get(source.suffix, "text")
    return f"# {path}\n\n````{language}\n{text}\n````\n"
