"""Types for the flags of the measuring programs."""

import argparse


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def numbers(text: str) -> list[int]:
    return [positive(word) for word in text.split(",")]
