"""The benchmarks' scores, in plain Python and NumPy. Nothing here imports torch.

Start with `captions.score_captions`. It tokenises captions as the COCO benchmark does (`ptb`, `ptb_rules`, and
`unspaced` for scripts without spaces), counts their n-grams (`ngrams`), and computes `bleu`, `rouge` and `cider`.
`cider` also holds the reward of self-critical training. The other tasks have `vqa`, `dense`, `grounding` and
`retrieval`. Further measures of captions are in `java` (METEOR and SPICE), `ter`, `objects` (CHAIR), `diversity` and
`agreement`. `results` reads any system's results file, `comparison` sets finished runs side by side, and `bootstrap`
gives the intervals.
"""
