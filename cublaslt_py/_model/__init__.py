"""Plain data: types, arrays, scales, problems, windows, steps, algorithms and cards."""
