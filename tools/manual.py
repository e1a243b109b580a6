"""Reads the code blocks of the README and docs/. Run, it writes their C++ as one program."""

import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]

FENCE = re.compile(
    r"^[ >]*(?P<fence>`{3,}|~{3,})(?P<language>.*)\n(?P<code>(?:.*\n)*?)[ >]*(?P=fence)$", re.M
)
INCLUDE = re.compile(r"^#include .*\n", re.M)


@dataclass
class Block:
    page: str
    line: int  # of its opening fence
    language: str
    code: str
    output: str | None = None  # a `text` block that follows at once

    def __str__(self) -> str:
        return f"{self.page}:{self.line}"


def parse(page: str, text: str) -> list[Block]:
    found: list[Block] = []
    end = 0
    for match in FENCE.finditer(text):
        language, code = match["language"].strip(), textwrap.dedent(match["code"])
        is_adjacent = bool(found) and not text[end : match.start()].strip()
        if language == "text" and is_adjacent:
            found[-1].output = code
        else:
            found.append(Block(page, text.count("\n", 0, match.start()) + 1, language, code))
        end = match.end()
    return found


def blocks(page: str, *languages: str) -> list[Block]:
    """Those in these languages, or all."""
    every = parse(page, (ROOT / page).read_text(encoding="utf-8"))
    return [block for block in every if block.language in languages or not languages]


def cpp_of_page(name: str, examples: list[Block]) -> str:
    """Each example goes on in a scope within the last one's, unless it has a `main` of its own.

    A form feed ends each one's output.
    """
    programs, body = "", ""
    for number, block in enumerate(examples, start=1):
        code = f'#line 1 "{block.page}, C++ example {number}"\n' + INCLUDE.sub("\n", block.code)
        if "int main()" in code:
            programs += f"namespace {name}_{number} {{\n"
            programs += code.replace("int main()", "auto main()") + "}\n"
            code = f"{name}_{number}::main();\n"
        body += f"{{\n{code}std::cout << '\\f';\n"
    return f"{programs}void {name}() {{\n{body}{'}' * len(examples)}}}\n"


def cpp_program() -> str:
    """It runs the examples of the page that its argument names."""
    pages = {page: examples for page in PAGES if (examples := blocks(page, "cpp"))}
    code = "".join(block.code for examples in pages.values() for block in examples)
    text = "".join(dict.fromkeys([*INCLUDE.findall(code), "#include <iostream>\n"]))
    main = "int main(int /*argc*/, char** argv) {\n"
    for number, (page, examples) in enumerate(pages.items()):
        text += cpp_of_page(f"page{number}", examples)
        main += f'  if (std::string(argv[1]) == "{page}") page{number}();\n'
    return f"{text}{main}}}\n"


if __name__ == "__main__":
    target, program = Path(sys.argv[1]), cpp_program()
    if not target.exists() or target.read_text(encoding="utf-8") != program:  # or it is built again
        target.write_text(program, encoding="utf-8")
