"""Prints some of a test's figures."""


def show(monitor, *metrics):
    results = monitor.results[0]
    for metric in metrics:
        value, low, high = results.estimate("clean", metric)
        print(f"{results.name}: {metric} {value:.4f} ({low:.4f} to {high:.4f})")
