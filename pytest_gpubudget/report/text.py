"""Small pieces of text. Cheap to import, as a run that measures nothing uses them too."""


def one_line(text: str) -> str:
    """Users' text with its line breaks and control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def not_checked_line(tests: int) -> str:
    plural = "" if tests == 1 else "s"
    return f"gpubudget: budgets were not checked for {tests} test{plural}; use --gpu-budget"


def skipped_for_gpu_line(tests: int) -> str:
    subject, them = (
        ("1 marked test was", "it") if tests == 1 else (f"{tests} marked tests were", "them")
    )
    return (
        f"{subject} skipped for want of a GPU: --gpu-budget-redirect-cuda runs {them} without one."
    )
