# A GitHub Actions workflow that fails if the model has become less robust. Copy it to .github/workflows/.
#
# Write the baseline once, and again whenever you accept a new model:
#   toughen evaluate net.py:build --weights model.safetensors --data images/test --eps 2/255 --json > baseline.json
name: robustness
on: [push, pull_request]
permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      # Pin toughen there, since a later release may attack harder than the one that wrote the baseline.
      - run: pip install -r requirements.txt
      - name: Attack the model
        run: >-
          toughen evaluate net.py:build --weights model.safetensors --data images/test --eps 2/255
          --min-clean 80% --min-robust 40% --baseline baseline.json --per-image rows.csv
      - name: Keep the list of the weakest images
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: weakest-images
          path: rows.csv
