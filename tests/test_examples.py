"""The examples' algorithms are the real ones, and their data loader rejects bad files."""

import math
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from trading import dqn
from trading.bars import BAR_COUNT, SESSION_BARS, synthetic_bars
from trading.environment import (
    FLAT,
    LONG,
    RISK_PENALTY,
    SHORT,
    TRADING_COST,
    WINDOW,
    TradingEnvironment,
)
from trading.features import RETURN, make_features
from trading.int8 import Int8Weight, quantize_weights
from trading.layers import GroupedLinear
from trading.mamba2 import mamba2_network
from trading.parquet import MIN_BARS, VALUE_COLUMNS, BarsError, read_bars
from trading.ppo import clipped_objective, generalized_advantages
from trading.replay import ReplayBuffer, Transitions
from trading.ssd import ssd
from trading.tft import Inputs, TemporalFusionTransformer, quantile_loss
from trading.workloads import WORKLOADS

CPU = torch.device("cpu")
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture(scope="module")
def bars():
    return synthetic_bars()


class TestMarket:
    def test_synthetic_bars_are_seeded_and_well_formed(self, bars):
        assert len(bars) == 10_000
        assert torch.equal(bars.close, synthetic_bars().close)
        assert (bars.high >= torch.maximum(bars.open, bars.close)).all()
        assert (bars.low <= torch.minimum(bars.open, bars.close)).all()

    @pytest.mark.parametrize(("trend", "low", "high"), [(0.6, 0.15, 0.4), (0.0, -0.04, 0.04)])
    def test_trend_makes_returns_predictable(self, trend, low, high):
        returns = synthetic_bars(trend=trend).close.log().diff()
        assert low < torch.corrcoef(torch.stack([returns[:-1], returns[1:]]))[0, 1] < high

    def test_features_do_not_look_ahead(self):
        bars = synthetic_bars(1_000)
        before = torch.cat(make_features(bars, CPU))
        for name in VALUE_COLUMNS:
            getattr(bars, name)[900:] *= 2
        after = torch.cat(make_features(bars, CPU))
        assert torch.equal(before[:900], after[:900])
        assert not torch.equal(before[900], after[900])

    def test_reward_is_the_unseen_return_less_costs(self):
        features = torch.randn(200, 5)
        environment = TradingEnvironment(features, accounts=1)
        assert torch.equal(environment.observe().market[0], features[:WINDOW])
        bought, _ = environment.step(torch.tensor([LONG]))
        sold, _ = environment.step(torch.tensor([SHORT]))
        first, second = features[WINDOW : WINDOW + 2, RETURN].tolist()
        assert bought.item() == pytest.approx(first - TRADING_COST - RISK_PENALTY)
        assert sold.item() == pytest.approx(-second - 2 * TRADING_COST - RISK_PENALTY, abs=1e-6)

    def test_an_episode_ends_flat_with_the_session(self):
        environment = TradingEnvironment(torch.randn(200, 5), accounts=1)
        dones = [environment.step(torch.tensor([LONG]))[1].item() for _ in range(SESSION_BARS)]
        assert dones == [False] * (SESSION_BARS - 1) + [True]
        assert environment.observe().position.item() == FLAT


class TestDQN:
    @staticmethod
    def numbered(start, stop):
        return Transitions(*[torch.arange(start, stop)] * len(Transitions._fields))

    def test_replay_samples_only_what_was_added(self):
        replay = ReplayBuffer(5, like=self.numbered(0, 1))
        replay.add(self.numbered(1, 4))
        assert len(replay) == 3
        assert set(replay.sample(200).action.tolist()) == {1, 2, 3}

    def test_replay_wraps_around_and_keeps_transitions_whole(self):
        replay = ReplayBuffer(5, like=self.numbered(0, 1))
        replay.add(self.numbered(1, 4))
        replay.add(self.numbered(4, 8))
        sample = replay.sample(200)
        assert len(replay) == 5
        assert set(sample.action.tolist()) == {3, 4, 5, 6, 7}
        assert all(torch.equal(part, sample.action) for part in sample)

    def test_replay_rejects_a_batch_larger_than_itself(self):
        with pytest.raises(ValueError, match="6 transitions do not fit"):
            ReplayBuffer(5, like=self.numbered(0, 1)).add(self.numbered(0, 6))

    def test_target_network_is_frozen_between_syncs(self, bars):
        def weights(network):
            return torch.nn.utils.parameters_to_vector(network.parameters())

        training = dqn.DQNTraining(bars, CPU, batch_scale=0.01)
        initial = weights(training.model)
        for _ in range(dqn.SYNC_EVERY - 1):
            training.step()
            assert torch.equal(weights(training.target), initial)
        training.step()
        assert torch.equal(weights(training.target), weights(training.model))
        assert not torch.equal(weights(training.target), initial)


class TestPPO:
    def test_advantages_match_a_worked_case(self):
        # The one-step errors are 1.5, 1.5 and 4. In the second account an episode ends at the
        # middle step, whose error becomes 0 and which takes nothing from the last.
        rewards = torch.tensor([[1.0], [2.0], [3.0]]).expand(3, 2)
        values = torch.tensor([[0.5], [2.0], [3.0], [8.0]]).expand(4, 2)
        dones = torch.tensor([[False, False], [False, True], [False, False]])
        advantages = generalized_advantages(rewards, values, dones, discount=0.5, lam=0.5)
        assert advantages.T.tolist() == [[2.125, 2.5, 4.0], [1.5, 0.0, 4.0]]

    @pytest.mark.parametrize(
        ("ratio", "advantage", "objective", "gradient"),
        [
            (1.1, 1.0, 1.1, 1.1),
            (1.5, 1.0, 1.2, 0.0),
            (0.5, 1.0, 0.5, 0.5),
            (1.5, -1.0, -1.5, -1.5),
            (0.5, -1.0, -0.8, 0.0),
        ],
    )
    def test_clipping_limits_gains_but_not_losses(self, ratio, advantage, objective, gradient):
        log_ratio = torch.tensor([math.log(ratio)], requires_grad=True)
        value = clipped_objective(log_ratio, torch.tensor([advantage]), clip=0.2)
        value.backward()
        assert (value.item(), log_ratio.grad.item()) == pytest.approx((objective, gradient))


class TestMamba2:
    @pytest.mark.parametrize("chunk", [1, 4, 24])
    @pytest.mark.parametrize("rate", [0.3, 10.0])
    def test_chunked_ssd_equals_the_recurrence(self, chunk, rate):
        x = torch.randn(2, 24, 3, 5, dtype=torch.float64)
        log_decay = -rate * torch.rand(2, 24, 3, dtype=torch.float64)
        b, c = (torch.randn(2, 24, 7, dtype=torch.float64) for _ in range(2))
        inputs = [tensor.requires_grad_() for tensor in (x, log_decay, b, c)]

        state, outputs = 0, []
        for t in range(24):
            added = torch.einsum("bhp,bn->bhpn", x[:, t], b[:, t])
            state = log_decay[:, t, :, None, None].exp() * state + added
            outputs.append(torch.einsum("bhpn,bn->bhp", state, c[:, t]))
        expected, actual = torch.stack(outputs, 1), ssd(*inputs, chunk)

        probe = torch.randn_like(x)
        torch.testing.assert_close(
            (actual, torch.autograd.grad(actual, inputs, probe)),
            (expected, torch.autograd.grad(expected, inputs, probe)),
            atol=1e-5,
            rtol=0,
        )

    def test_network_does_not_look_ahead(self):
        network, x = mamba2_network(inputs=4), torch.randn(2, 64, 4)
        changed = x.clone()
        changed[:, 40] += 1
        torch.testing.assert_close(network(x)[:, :40], network(changed)[:, :40])
        assert (network(x)[:, 40:] != network(changed)[:, 40:]).all()


class TestTFT:
    @pytest.fixture
    def model(self):
        return TemporalFusionTransformer(static=2, past=5, future=3, width=16, heads=4)

    @pytest.fixture
    def inputs(self):
        return Inputs(torch.randn(6, 2), torch.randn(6, 10, 5), torch.randn(6, 4, 3))

    def test_a_horizon_does_not_see_later_ones(self, model, inputs):
        before = model(inputs).quantiles
        inputs.future[:, 2] += 1
        after = model(inputs).quantiles
        torch.testing.assert_close(before[:, :2], after[:, :2])
        assert (before[:, 2:] != after[:, 2:]).all()

    def test_windows_do_not_see_each_other(self, model, inputs):
        alone = model(Inputs(*(part[3:4] for part in inputs)))
        torch.testing.assert_close(alone.quantiles, model(inputs).quantiles[3:4])

    def test_selection_and_attention_weights_are_distributions(self, model, inputs):
        forecast = model(inputs)
        torch.testing.assert_close(forecast.past_selection.sum(-1), torch.ones(6, 10))
        torch.testing.assert_close(forecast.attention.sum(-1), torch.ones(6, 4))
        assert (forecast.attention > 0).sum(-1).tolist() == [[11, 12, 13, 14]] * 6

    def test_static_context_steers_the_selection(self, model, inputs):
        other = inputs._replace(static=inputs.static + 1)
        assert not torch.allclose(model(inputs).past_selection, model(other).past_selection)

    def test_every_parameter_is_trained(self, model, inputs):
        quantile_loss(model(inputs).quantiles, torch.randn(6, 4)).backward()
        assert [name for name, weight in model.named_parameters() if weight.grad is None] == []

    def test_quantile_loss_matches_a_worked_case(self):
        loss = quantile_loss(torch.tensor([[0.0, 2.0, 4.0]]), torch.tensor([1.0]))
        assert loss.item() == pytest.approx((0.1 * 1 + 0.5 * 1 + 0.1 * 3) / 3)

    def test_int8_model_keeps_no_float_weights_and_stays_close(self, model, inputs):
        expected = model(inputs).quantiles
        float_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
        quantize_weights(model)
        float_layers = torch.nn.Linear | torch.nn.LSTM | GroupedLinear
        assert not any(isinstance(module, float_layers) for module in model.modules())
        assert sum(tensor.nbytes for tensor in model.state_dict().values()) < 0.4 * float_bytes
        torch.testing.assert_close(model(inputs).quantiles, expected, atol=0.05, rtol=0)


def test_int8_round_trip_is_within_half_a_step_in_every_channel():
    weight = torch.randn(4, 64) * torch.tensor([[1e-4], [1.0], [1e4], [0.0]])
    stored = Int8Weight(weight)
    assert stored.values.dtype == torch.int8
    assert ((stored() - weight).abs() <= 0.501 * weight.abs().amax(1, keepdim=True) / 127).all()


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_takes_the_same_steps_each_time(name, bars):
    def losses():
        workload = WORKLOADS[name](bars, CPU, 0.02)
        return [workload.step().item() for _ in range(2)]

    assert losses() == losses()


class TestOwnBars:
    @staticmethod
    def columns(rows=MIN_BARS):
        return {name: [1.0 + row for row in range(rows)] for name in VALUE_COLUMNS}

    @pytest.fixture
    def write(self, tmp_path):
        def write(columns):
            pq.write_table(pa.table(columns), tmp_path / "spy.parquet")
            return tmp_path / "spy.parquet"

        return write

    @staticmethod
    def assert_rejected(path, cause):
        with pytest.raises(BarsError, match=cause) as raised:
            read_bars(path)
        assert str(path) in str(raised.value)

    def test_names_ignore_case_and_spaces(self, write):
        columns = {f" {name.title()} ": values for name, values in self.columns().items()}
        bars = read_bars(write({**columns, "Symbol": ["SPY"] * MIN_BARS}))
        assert (bars.source, bars.close.tolist()) == ("spy.parquet", self.columns()["close"])

    def test_takes_the_latest_bars_in_time_order(self, write):
        rows = BAR_COUNT + 5
        times = pa.array(range(rows, 0, -1), pa.timestamp("s"))
        bars = read_bars(write({**self.columns(rows), "Timestamp": times}))
        assert bars.close.tolist() == list(range(BAR_COUNT, 0, -1))

    def test_date_and_time_sort_together(self, write):
        dates = [f"{3000 - row // 2}-01-01" for row in range(MIN_BARS)]
        times = ["16:00", "09:30"] * (MIN_BARS // 2)
        bars = read_bars(write({**self.columns(), "time": times, "date": dates}))
        assert bars.close.tolist() == list(range(MIN_BARS, 0, -1))

    def test_a_market_without_volume_has_finite_features(self, write):
        bars = read_bars(write({**self.columns(), "volume": [0] * MIN_BARS}))
        assert torch.cat(make_features(bars, CPU)).isfinite().all()

    @pytest.mark.parametrize(
        ("column", "value", "shown"),
        [
            ("close", math.nan, "nan"),
            ("high", math.inf, "inf"),
            ("open", None, "a null"),
            ("low", 0.0, "0.0"),
            ("close", -3.0, "-3.0"),
            ("volume", -1.0, "-1.0"),
        ],
    )
    def test_a_bad_value_is_named_with_its_row(self, write, column, value, shown):
        columns = self.columns()
        columns[column][17] = value
        self.assert_rejected(write(columns), f"column '{column}' has {shown} at row 17")

    @pytest.mark.parametrize(
        ("column", "value", "cause"),
        [
            ("close", "n/a", "'close' holds string, not numbers"),
            ("close", 5.0, "'close' never changes"),
            ("CLOSE", 5.0, "more than one column is named 'close'"),
            ("date", None, "'date' has a null"),
            ("date", "12/31/2024", "'12/31/2024', which is not ISO 8601"),
        ],
    )
    def test_a_bad_column_is_named(self, write, column, value, cause):
        self.assert_rejected(write({**self.columns(), column: [value] * MIN_BARS}), cause)

    def test_missing_column(self, write):
        columns = self.columns()
        del columns["volume"]
        self.assert_rejected(write(columns), "missing column 'volume'")

    @pytest.mark.parametrize("rows", [0, MIN_BARS - 1])
    def test_too_few_rows(self, write, rows):
        self.assert_rejected(write(self.columns(rows)), f"too few rows: {rows:,}")

    def test_unreadable_files(self, tmp_path):
        (tmp_path / "text.parquet").write_text("open,high,low,close,volume\n")
        self.assert_rejected(tmp_path / "text.parquet", "cannot be read as a Parquet file")
        self.assert_rejected(tmp_path / "absent.parquet", "no such file")
        self.assert_rejected(tmp_path, "is not a file")

    @staticmethod
    def collect(path):
        command = [sys.executable, "-m", "pytest", "test_ppo.py", "--co", "-q", f"--bars={path}"]
        return subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, timeout=120)

    def test_the_option_gives_tests_their_own_ids(self, write):
        assert "test_ppo[spy]" in self.collect(write(self.columns())).stdout

    def test_a_bad_file_is_a_usage_error(self, tmp_path):
        result = self.collect(tmp_path / "absent.parquet")
        assert result.returncode == pytest.ExitCode.USAGE_ERROR
        assert "absent.parquet: no such file" in result.stderr
