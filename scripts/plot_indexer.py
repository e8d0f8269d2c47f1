"""Draws docs/indexer.png: the demo's indexer, as the model is about to write a code. Needs the `research` extra."""

import sys

from dsa_jax import LLM, research

if __name__ == "__main__":
    llm = LLM()
    messages, answer = research.recall_question(facts=280)
    trace = research.Lab(llm).trace(llm.render(messages) + answer[: -len(" 1234.")])
    trace.plot(layers=[3]).savefig(sys.argv[1], dpi=130)
