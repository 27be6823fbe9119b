"""CPU time of the scanner, from 10 KB to 10 MB, on ordinary and on hostile output.

    python benchmarks/parse.py [--chunk CHARACTERS] [--largest BYTES] [WORD in a row's name]

Linear time shows as a row of equal figures. It exits with 1 if a row grows more than fourfold.
"""

import argparse
import gc
import sys
import time

from proxy.core.request import Tool
from proxy.formats import Formats, Registry

WORDS = "The tide turns at noon, and the wind backs to the south west by evening. " * 3 + "\n"
ESCAPED = WORDS.replace("\n", "\\n")
TOOLS = [Tool("f", parameters={"properties": {"s": {"type": "string"}, "a": {"type": "array"}}})]
JSON = '<tool_call>\n{"name": "f", "arguments": {'
XML = "<tool_call>\n<function=f>\n<parameter=s>\n"
XML_END = "\n</parameter>\n</function>\n</tool_call>"

# The tool format, a start, what repeats, and an end.
OUTPUTS = {
    "plain text": ("qwen", "", WORDS, ""),
    "plain thought": ("qwen", "<think>", WORDS, "</think>"),
    "JSON string": ("qwen", JSON + '"s": "', ESCAPED, '"}}\n</tool_call>'),
    "XML string": ("qwen_xml", XML, WORDS, XML_END),
    "Python string": ("pythonic", '[f(s="', ESCAPED, '")]'),
    "Gemma string": ("gemma4", '<|tool_call>call:f{s:<|"|>', WORDS, '<|"|>}<tool_call|>'),
    "many calls": ("qwen", "", JSON + '"s": "high water"}}\n</tool_call>\n', ""),
    "unclosed call in a thought": ("qwen", "<think>" + JSON + '"s": "', ESCAPED, ""),
    "unclosed markers": ("qwen", "", "<tool_call>", ""),
    "unclosed parameters": ("qwen_xml", XML, "<parameter=x>\n</parameter>\n<parameter=x>", ""),
    "forgotten closing tags": ("qwen_xml", "", XML + "a\n</function>\n</tool_call> So. ", ""),
    "unclosed strings": ("qwen", "", JSON + '"s": "high water}}\n</tool_call>\n', ""),
    "broken list of calls": ("lfm2.5", "<|tool_call_start|>[", "f(s='a'), f(s), f(a=[), ", ""),
    "broken drafts in many thoughts": ("qwen_xml", "", f"<think>{XML}</think>", ""),
    "many unclosed thoughts": ("qwen", "", f"<think>{JSON}}}}}</tool_call>", ""),
    "arguments before any name": ("llama", "<think>", '{"parameters": ', ""),
    "deep JSON": ("qwen", JSON + '"a": ', "[", ""),
    "deep Python": ("pythonic", "[f(a=", "[", ""),
    "deep elements": ("minimax_m3", ']<]minimax[>[<invoke name="f">', "]<]minimax[>[<a>", ""),
}


def seconds(formats: Formats, chunks: list[str]) -> float:
    scanner = formats.scanner("", TOOLS)
    gc.collect()
    start = time.process_time()
    for chunk in chunks:
        scanner.feed(chunk)
    scanner.finish(cut=False)
    return time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--chunk", type=int, default=4, help="a token is about 4 characters")
    parser.add_argument("--largest", type=int, default=10**7)
    options = parser.parse_args()
    sizes = [10**power for power in range(4, 8) if 10**power <= options.largest]
    registry, linear = Registry(), True
    print("Microseconds of CPU for each 4 characters")
    print("| Output |" + "".join(f" {size:,} |" for size in sizes))
    for name, (tool, start, middle, end) in OUTPUTS.items():
        if options.word not in name:
            continue
        formats, row = Formats(registry.tool(tool), registry.reasoning("qwen3")), []
        for size in sizes:
            text = start + middle * (size // len(middle)) + end
            chunks = [text[at : at + options.chunk] for at in range(0, len(text), options.chunk)]
            best = min(seconds(formats, chunks) for _ in range(3 if size < 10**6 else 1))
            row.append(best / len(text) * 4e6)
        linear &= row[-1] < 4 * row[0]
        print(f"| {name} |" + "".join(f" {cost:.2f} |" for cost in row), flush=True)
    return 0 if linear else 1


if __name__ == "__main__":
    sys.exit(main())
