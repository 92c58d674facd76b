"""Plain data: types, arrays, scales, problems, steps, algorithms and cards."""
