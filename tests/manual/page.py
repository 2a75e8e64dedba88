"""Reads the steps of a page, and compares or replaces the output that it shows."""

import re
from dataclasses import dataclass

BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<body>.*?)^```$", re.MULTILINE | re.DOTALL)

# This is all that may differ between a page and a run.
VARIABLE = {
    "<id>": r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
    "<hex>": r"\b(lg_)?([0-9a-f]{8})+\b",
    "<time>": r"\b(\d{4}-\d\d-\d\dT)?\d\d:\d\d:\d\d(\.\d+)?Z?",
    "<version>": r"(?<=leasegate )\d+\.\d+\.\d+\S*",
    # The gateway signs its receipts every second, and each signature takes a line.
    "<line>": r"(?<=\bseq ) *\d+|(?<=\bline )\d+|(?<=\.jsonl:)\d+",
    # A client opens its stream in the background, and may exit before that leaves a receipt.
    "<count>": r"\b[1-9]\d*(?= receipts\b)",
}


@dataclass
class Step:
    """A block of commands, and what the page says that they print."""

    line: int
    commands: str
    # Whether the text before the block tells the reader to press Ctrl-C.
    interrupts: bool
    # The part of the page that holds the output's block. It is empty if there is none.
    span: tuple[int, int]
    shown: str = ""


def steps(page: str) -> list[Step]:
    found: list[Step] = []
    end = 0
    for block in BLOCK.finditer(page):
        line = page.count("\n", 0, block.start()) + 1
        if block["language"] == "sh":
            interrupts = "Ctrl-C" in page[found[-1].span[1] if found else 0 : block.start()]
            found.append(Step(line, block["body"], interrupts, (block.end(), block.end())))
        elif block["language"] == "text":
            if not found or found[-1].shown or page[end : block.start()].strip():
                raise ValueError(f"line {line}: a text block must directly follow an sh block")
            found[-1].shown = block["body"]
            found[-1].span = (end, block.end())
        elif block["language"] in ("", "bash", "shell", "console"):
            raise ValueError(f"line {line}: this block would not be run; mark it as sh or text")
        end = block.end()
    if not found:
        raise ValueError("there is no sh block to run")
    return found


def comparable(output: str) -> list[str]:
    for name, pattern in VARIABLE.items():
        output = re.sub(pattern, name, output)
    return [" ".join(line.split()) for line in output.strip().splitlines()]


def with_outputs(page: str, outputs: list[tuple[Step, str]]) -> str:
    for step, output in sorted(outputs, key=lambda pair: pair[0].span, reverse=True):
        text = output.strip("\n")
        block = f"\n\n```text\n{text}\n```" if text else ""
        page = page[: step.span[0]] + block + page[step.span[1] :]
    return page
