"""The predicted syncs against those that torch's CUDA code itself warns of."""

SYNCS = """
    import warnings

    @pytest.mark.gpu_budget(rerun=False)
    def test_it(profiler):
        x, host = torch.ones(256, device="cuda"), torch.ones(256)
        counts, mask = x.long(), x > 0
        for text in [
            "x.sum()", "x.sum().item()", "x.tolist()", "x.cpu()", "host.cuda()", "x.nonzero()",
            "x[mask]", "x[counts]", "x[[0, 1]]", "x.masked_fill(mask, 1)", "x.masked_select(mask)",
            "x.__setitem__(mask, 1)", "1 if x[0] else 2", "x.equal(-x)", "x.sort()",
            "torch.tensor([1.0], device='cuda')", "x * host[0]", "x.topk(2)", "host.tolist()",
            "x.to('cpu', non_blocking=True)", "torch.where(mask, x, 0)", "torch.where(mask)",
        ]:
            step = eval(f"lambda: [({text}), None][1]", locals() | globals())
            profiler(step, name=text, steps=2, warmup=0)
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                step()
                torch.cuda.set_sync_debug_mode("default")
            profiler.extra_info[text] = any("called a sync" in str(w.message) for w in warned)
"""


def test_what_waits_on_a_card_is_what_is_predicted_to(gpu, predicting):
    predicting.write(SYNCS)
    real = predicting.check(fresh=True, device="cuda").tests["test_it"].extra_info
    predicted = predicting.check(fresh=True, CUDA_VISIBLE_DEVICES="").tests["test_it"]
    work = {each["name"]: each["work"] for each in predicted.measurements}
    waits = {name: bool(each) and "gpu_syncs" in each["by_line"] for name, each in work.items()}
    assert waits == real == predicted.extra_info
    assert 8 < sum(real.values()) < len(real) - 8
