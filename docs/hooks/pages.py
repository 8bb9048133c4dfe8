"""Gives MkDocs the pages that are not files in docs/.

Links are written to work in a checkout. So the README becomes the home page, whatever else a page
links to outside docs/ gets a page too, and each link is pointed at its target's page.
"""

import posixpath
import re
from pathlib import Path

import reference
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=(?:#[\w-]+)?\))")
# A cell of a table that holds a number and its unit, or a range, and should stay on one line.
FIGURE = re.compile(r"(?<=\| )[\d.,]+ (\w+|to [\d.,]+)(?= \|)")
LANGUAGES = {".c": "c", ".h": "c", ".java": "java", ".py": "python", ".swift": "swift"}
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"

# The path in the checkout that each page stands for, by the page's address.
origins: dict[str, Path] = {}


def address(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    if path.parent == ROOT and path.suffix == ".md":
        return "index.md" if path.name == "README.md" else path.name.lower()
    return f"source/{path.relative_to(ROOT).as_posix()}.md"


def target(origin: Path, link: str) -> Path | None:
    """Return what a link names in the checkout. MkDocs reports one that names nothing."""
    path = ((origin if origin.is_dir() else origin.parent) / link).resolve()
    return path if path.exists() and ROOT in path.parents else None


def markdown_of(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text("utf-8")
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir())
        body = "\n".join(f"- [`{n}`]({n})" for n in names if not n.startswith((".", "__pycache__")))
    else:
        body = f"````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text('utf-8')}\n````"
    return f"{UNSEARCHED}# `{path.relative_to(ROOT).as_posix()}`\n\n{body}\n"


def on_files(files, config):
    origins.clear()
    waiting = [ROOT / "README.md", *DOCS.glob("*.md")]
    while waiting:
        path = waiting.pop()
        inside = path.is_relative_to(DOCS)
        if address(path) in origins or (inside and path.suffix != ".md"):
            continue
        origins[address(path)], text = path, markdown_of(path)
        if not inside:
            files.append(File.generated(config, address(path), content=text))
        if shows_links(path):
            waiting += filter(None, (target(path, link) for link in LINK.findall(text)))

    (section,) = (entry["Reference"] for entry in config.nav if "Reference" in entry)
    for name, text in reference.pages().items():
        files.append(File.generated(config, f"reference/{name}.md", content=text))
        section.append({name: f"reference/{name}.md"})
    return files


def shows_links(path: Path) -> bool:
    return path.suffix == ".md" or path.is_dir()


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri

    def point(link: re.Match[str]) -> str:
        path = target(origins[here], link[0])
        return posixpath.relpath(address(path), posixpath.dirname(here)) if path else link[0]

    if here not in origins or not shows_links(origins[here]):
        return markdown
    markdown = FIGURE.sub(lambda cell: cell[0].replace(" ", "&nbsp;"), markdown)
    return LINK.sub(point, markdown)
