"""torch's warnings beside the predicted GPU, against those of a plain pytest."""

WARNING = """
    import warnings
    F = nn.functional
    DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    pytestmark = pytest.mark.gpu_budget

    def ones(*shape, **options): return torch.ones(shape, device=DEVICE, **options)

    def in_a_hook():
        x = ones(2, requires_grad=True)
        x.register_hook(lambda gradient: F.softmax(gradient))
        x.sum().backward()

    CALLS = [
        lambda: torch.tensor(ones(2)),
        lambda: ones(1).std(),
        lambda: F.mse_loss(ones(3, 1), ones(3)),
        lambda: nn.MSELoss()(ones(3, 1), ones(3)),
        lambda: nn.Softmax()(ones(2, 2)),
        lambda: (ones(2, requires_grad=True) * 2).grad,
        lambda: torch.add(ones(3), ones(3), out=ones(2)),
        in_a_hook,
    ]
"""


def test_a_warning_has_the_place_that_it_has_in_a_plain_run(predicting):
    predicting.write(
        WARNING
        + """
    @pytest.mark.parametrize("call", CALLS)
    def test_it(call):
        with warnings.catch_warnings(record=True) as seen, open("places", "a") as places:
            warnings.simplefilter("always")
            call()
            print([(each.filename, each.lineno) for each in seen], file=places)
    """
    )
    predicting.run().assert_outcomes(passed=8)
    predicting.check().assert_outcomes(passed=8)
    places = (predicting.path / "places").read_text().splitlines()
    assert places[8:] == places[:8] and "[]" not in places


def test_filters_that_name_a_module_still_apply(predicting):
    predicting.write(
        WARNING
        + """
    @pytest.mark.filterwarnings("error", "ignore::UserWarning:torch.nn.modules.loss")
    def test_ignored(): CALLS[3]()

    @pytest.mark.filterwarnings("error::UserWarning:test_it")
    def test_an_error(): CALLS[0]()
    """
    )
    outcomes = [test.outcome for test in predicting.check().tests.values()]
    assert outcomes == ["passed", "failed"]
