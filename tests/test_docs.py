import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def list_anchors(path):
    """GitHub drops a heading's punctuation, and numbers the headings that repeat."""
    tokens, anchors, slugs = parse_page(path), [], []
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            anchors.append(f"{slug}-{slugs.count(slug)}" if slug in slugs else slug)
            slugs.append(slug)
    return anchors


def find_broken_links(page):
    broken_links = []
    for token in (child for parent in parse_page(page) for child in parent.children or ()):
        url = urlsplit(link := token.attrs.get("href") or token.attrs.get("src", ""))
        if link and not url.scheme:
            target = page.parent / unquote(url.path) if url.path else page
            anchor = unquote(url.fragment)
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `a_b.json`, again\n\n```\n# Code\n```\n\n[valid](page.md#a_bjson-again) [x](#code)\n\n"
        "| Table |\n| --- |\n| ![x](missing.png) [external](https://example.com/x) |\n"
    )
    assert find_broken_links(page) == ["#code", "missing.png"]
