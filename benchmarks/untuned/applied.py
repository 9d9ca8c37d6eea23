"""Applied problems in their own units, each with a hand-written `rule` from observation to action.

The constants of each rule are the best of a coarse grid.
"""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

# An observation, a state, a reward, whether the episode is terminated or truncated, and an info.
Step = tuple[Any, Any, Any, Any, bool, dict[str, Any]]


def reals(*shape: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape)


def daily(hour: jax.Array) -> jax.Array:
    return jnp.sin(2 * jnp.pi * hour / 24)


class Problem:
    """Its state is a dict, of which `observe` shows a part."""

    def observe(self, state: dict[str, Any]) -> Any:
        raise NotImplementedError

    def started(self, **state: Any) -> tuple[Any, Any]:
        state = {name: jnp.asarray(x, float) for name, x in state.items()}
        return self.observe(state), state

    def stepped(self, reward: Any, state: dict[str, Any], over: Any = False) -> Step:
        return *self.started(**state), reward, over, False, {}


class Battery(Problem):
    """Each hour, idle, buy or sell 500 kWh at a price near 100 for each MWh. A tenth is lost."""

    observation_space = spaces.Dict(price=reals(1), charge=reals(1), hour=reals(1), meter=reals(1))
    action_space = spaces.Discrete(3)

    def observe(self, state: dict[str, Any]) -> Any:
        seen = {"price": self.price(state), **state}
        return {name: seen[name][None] for name in self.observation_space}

    def price(self, state: dict[str, Any]) -> jax.Array:
        return 100 + 35 * daily(state["hour"] - 12) + state["noise"]

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        meter = 200_000 + 5000 * jax.random.uniform(key)
        return self.started(hour=0, charge=0, noise=0, meter=meter)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        charge = jnp.clip(state["charge"] + jnp.array([0, 500, -500])[action], 0, 2000)
        bought = charge - state["charge"]
        paid = -self.price(state) * jnp.where(bought > 0, bought, 0.9 * bought) / 1000
        noise, hour = 0.7 * state["noise"] + 8 * jax.random.normal(key), state["hour"] + 1
        now = {
            "hour": hour,
            "charge": charge,
            "noise": noise,
            "meter": state["meter"] + abs(bought),
        }
        return self.stepped(paid, now, hour == 48)

    def rule(self, obs: Any, cheap: float = 80, dear: float = 125) -> jax.Array:
        price, is_late = obs["price"][0], obs["hour"][0] >= 42
        return jnp.where((price > dear) | is_late, 2, jnp.where(price < cheap, 1, 0))


class Inventory(Problem):
    """Order goods that arrive in two days. A piece costs 7, sells for 12, and 0.5 a day to keep."""

    observation_space, action_space = reals(4), spaces.Box(0, 4000, (1,))
    max_episode_steps = 60

    def observe(self, state: dict[str, Any]) -> Any:
        return jnp.stack([state[name] for name in ("stock", "tomorrow", "later", "forecast")])

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        level = jax.random.uniform(key, minval=500, maxval=1500)
        return self.started(stock=level, tomorrow=level, later=level, forecast=level)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        today, trend = jax.random.normal(key, (2,))
        sold = jnp.clip(state["forecast"] * (1 + 0.25 * today), 0, state["stock"])
        left, forecast = state["stock"] - sold, 100 + 0.9 * state["forecast"] + 120 * trend
        now = {"stock": jnp.minimum(left + state["tomorrow"], 8000), "tomorrow": state["later"]}
        now |= {"later": action[0], "forecast": jnp.maximum(forecast, 100)}
        return self.stepped(12 * sold - 7 * action[0] - 0.5 * left, now)

    def rule(self, obs: jax.Array, days: float = 4.5) -> jax.Array:
        return jnp.clip(days * (0.75 * obs[3] + 250) - obs[:3].sum(), 0, 4000)[None]


class Office(Problem):
    """Heat a room in watts and open its window, for pay while it is warm and its air is fresh."""

    observation_space = spaces.Dict(kelvin=reals(2), co2=reals(1), pascal=reals(1), used=reals(1))
    action_space = spaces.Dict(watts=spaces.Box(0, 8000, (1,)), window=spaces.Discrete(2))
    max_episode_steps = 96

    def observe(self, state: dict[str, Any]) -> Any:
        return {
            "kelvin": jnp.stack([state["inside"], self.outside(state)]),
            "co2": state["co2"][None],
            "pascal": jnp.array([101_325.0]),
            "used": self.used(state)[None],
        }

    def outside(self, state: dict[str, Any]) -> jax.Array:
        return state["season"] + 4 * daily(state["hour"] - 9)

    def used(self, state: dict[str, Any]) -> jax.Array:
        return 1.0 * (abs(state["hour"] % 24 - 13) < 7)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        season = jax.random.uniform(key, minval=273, maxval=285)
        return self.started(hour=0, inside=289, co2=450, season=season)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        watts, window, used = action["watts"][0], action["window"], self.used(state)
        lost = (0.08 + 0.12 * window) * (state["inside"] - self.outside(state))
        inside = state["inside"] + watts / 2000 - lost + 0.1 * jax.random.normal(key)
        co2 = state["co2"] + 150 * used - (0.02 + 0.5 * window) * (state["co2"] - 420)
        comfort = jnp.exp(-(((inside - 294) / 2) ** 2)) * jax.nn.sigmoid((1200 - co2) / 100)
        now = state | {"hour": state["hour"] + 0.5, "inside": inside, "co2": co2}
        return self.stepped(10 * used * comfort - 0.0003 * watts, now)

    def rule(self, obs: Any, stale: float = 800, idle: float = 292) -> Any:
        (inside, outside), window = obs["kelvin"], 1 * (obs["co2"][0] > stale)
        wanted = jnp.where(obs["used"][0] > 0, 294, idle)
        watts = 2000 * (wanted - inside + (0.08 + 0.12 * window) * (inside - outside))
        return {"watts": jnp.clip(watts, 0, 8000)[None], "window": window}


class Loading(Problem):
    """Load the most valuable of 12 parcels onto a van that takes 1,200 kg."""

    observation_space = spaces.Dict(
        kg=reals(12), value=reals(12), room=reals(1), action_mask=spaces.MultiBinary(12)
    )
    action_space = spaces.Discrete(12)

    def observe(self, state: dict[str, Any]) -> Any:
        fits = (state["value"] > 0) & (state["kg"] <= state["room"])
        return state | {"action_mask": fits.astype(jnp.int8)}

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        kg, value = jax.random.uniform(key, (2, 12), minval=0.1)
        return self.started(kg=500 * kg, value=9000 * value, room=jnp.array([1200]))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        now = {
            "value": state["value"].at[action].set(0),
            "room": state["room"] - state["kg"][action],
        }
        over = ~self.observe(state | now)["action_mask"].any()
        return self.stepped(state["value"][action], state | now, over)

    def rule(self, obs: Any, power: float = 0.75) -> jax.Array:
        return jnp.argmax(obs["action_mask"] * obs["value"] / obs["kg"] ** power)


class Pump(Problem):
    """Run a pump, or service it before it breaks. A rare alarm tells of a crack that grows fast."""

    observation_space, action_space, max_episode_steps = reals(3), spaces.Discrete(2), 200

    def observe(self, state: dict[str, Any]) -> Any:
        metres = 2e-5 * (1 + state["wear"] + 0.05 * state["noise"])  # of its vibration
        return jnp.stack([metres, 3600 * state["hours"], state["cracked"]])

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return self.started(wear=0.5 * jax.random.uniform(key), hours=0, cracked=0, noise=0)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        use, crack, noise = jax.random.uniform(key, (3,))
        wear = state["wear"] + 0.06 * use + state["cracked"]
        breaks = (wear > 1) & (action == 0)
        runs = ~breaks & (action == 0)
        now = {"wear": wear, "hours": state["hours"] + 1, "cracked": crack < 0.01}
        reward = jnp.where(runs, 400.0, jnp.where(breaks, -9000, -1500))
        return self.stepped(
            reward, {k: runs * x for k, x in now.items()} | {"noise": 2 * noise - 1}
        )

    def rule(self, obs: jax.Array, worn: float = 0.9) -> jax.Array:
        return 1 * ((obs[0] > 2e-5 * (1 + worn)) | (obs[2] > 0))


class Reservoir(Problem):
    """Release water through a turbine each day, in cubic metres. What spills over is fined."""

    observation_space, action_space = reals(3), spaces.Box(0, 3e6, (1,))
    max_episode_steps = 120

    def observe(self, state: dict[str, Any]) -> Any:
        return jnp.stack([state["volume"], 1e6 * jnp.exp(state["rain"]), self.price(state)])

    def price(self, state: dict[str, Any]) -> jax.Array:
        return 0.08 * jnp.exp(state["market"])

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return self.started(volume=4e6 * jax.random.uniform(key), rain=0, market=0)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        released, (rain, market) = (
            jnp.minimum(action[0], state["volume"]),
            jax.random.normal(key, 2),
        )
        volume = state["volume"] - released + 1e6 * jnp.exp(state["rain"])
        pay = self.price(state) * released * (0.6 + 0.4 * state["volume"] / 2e7)
        now = {"rain": 0.8 * state["rain"] + 0.3 * rain, "volume": jnp.minimum(volume, 2e7)}
        now["market"] = 0.5 * state["market"] + 0.5 * market
        return self.stepped(pay - 0.05 * jnp.maximum(volume - 2e7, 0), now)

    def rule(self, obs: jax.Array, empty: float = 0.3, fall: float = 0.9) -> jax.Array:
        return 3e6 * (obs[2] > empty * (1 - fall * obs[0] / 2e7))[None]


class Tickets(Problem):
    """Sell 2,000 tickets in 30 days. Set the price, and choose whether to pay for advertising."""

    observation_space = spaces.Dict(left=reals(1), days=reals(1), visits=reals(1))
    action_space = spaces.Dict(price=spaces.Box(20, 400, (1,)), advert=spaces.Discrete(2))

    def observe(self, state: dict[str, Any]) -> Any:
        return {name: x[None] for name, x in state.items()}

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        visits = jax.random.uniform(key, minval=2000, maxval=12_000)
        return self.started(left=2000, days=30, visits=visits)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        price, advert, (today, trend) = (
            action["price"][0],
            action["advert"],
            jax.random.normal(key, 2),
        )
        wanted = 0.05 * state["visits"] * (1 + advert) * jnp.exp(0.2 * today - price / 70)
        sold, visits = jnp.minimum(wanted, state["left"]), state["visits"] * jnp.exp(0.05 * trend)
        now = {"left": state["left"] - sold, "days": state["days"] - 1, "visits": visits}
        return self.stepped(price * sold - 2900 * advert, now, now["days"] == 0)

    def rule(self, obs: Any, busy: float = 3000) -> Any:
        """The price at which the last ticket sells on the last day."""
        advert = 1 * (obs["visits"][0] > busy)
        demand = 0.05 * obs["visits"] * (1 + advert) * obs["days"]
        price = 70 * jnp.log(demand / jnp.maximum(obs["left"], 1))
        return {"price": jnp.clip(price, 70, 400), "advert": advert}


class Routing(gymnasium.Env[Any, Any]):
    """In Python: send each request to a server that is up, for pay that falls with its delay."""

    observation_space = spaces.Dict(queued=reals(4), speed=reals(4), request=reals(1))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.queued, self.count = np.zeros(4), 0  # bytes, and below those of a millisecond
        self.speed = self.np_random.uniform(2e4, 2e5, 4)
        return self._next_request(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.queued[action] += self.request
        delay = self.queued[action] / self.speed[action]
        self.queued, self.count = np.maximum(self.queued - self.speed, 0), self.count + 1
        return self._next_request(), 0.002 * np.exp(-delay / 4), False, self.count == 50, {}

    def action_masks(self) -> np.ndarray:
        return np.arange(4) != self.down

    def rule(self, obs: Any) -> Any:
        delays = (obs["queued"] + obs["request"]) / obs["speed"]
        return np.argmin(np.where(self.action_masks(), delays, np.inf))

    def _next_request(self) -> Any:
        self.request, self.down = self.np_random.exponential(3e5), self.np_random.integers(8)
        seen = {"queued": self.queued, "speed": self.speed, "request": [self.request]}
        return {name: np.array(x, np.float32) for name, x in seen.items()}
