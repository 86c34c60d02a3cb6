"""Greedy generation for a corpus of prompts, a batch at a time, with a Hugging Face model.

fastloader prepare RECORDS... --tokenizer MODEL --chat --prompts --val 0 --test 0 --out data
python generate.py MODEL data
"""

import sys

import transformers

import fastloader as fl

BATCH_SIZE, SEQ_LEN, NEW_TOKENS = 4, 64, 8


def continuations(model, prompts):
    """Yields the new ids for each prompt, in the corpus's order."""
    end = prompts.eos_id
    rows = fl.Padded(prompts, SEQ_LEN, shift=False, shuffle=False, side="left", overflow="truncate_start")
    for batch in fl.Loader(fl.Layout(rows, "huggingface"), BATCH_SIZE, epochs=1, output="torch"):
        given = {name: batch[name][batch["valid"]].to(model.device) for name in ("input_ids", "attention_mask")}
        generated = model.generate(
            **given, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=end, pad_token_id=end
        )
        for ids in generated[:, SEQ_LEN:].tolist():
            yield ids[: ids.index(end)] if end in ids else ids


if __name__ == "__main__":
    corpus = fl.open_corpus(f"{sys.argv[2]}/train")
    for i, ids in enumerate(continuations(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), corpus)):
        print(repr(corpus.decode(corpus.document(i))), "->", repr(corpus.decode(ids)))
