# `mkdocs serve` shows the manual, and `mkdocs build` writes it to site/. A broken link fails both.
site_name: truestep
strict: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
not_in_nav: source-*.md
hooks: [scripts/site_pages.py]
watch: [README.md, CHANGELOG.md]
theme:
  name: readthedocs
  navigation_depth: 3
extra_css: [site.css]
plugins:
  - search:
      separator: '[\s\-=,:()\[\]]+' # so that trainer.clip_norm finds trainer.clip_norm=1

nav:
  - Start:
      - index.md
      - tutorial.md
      - porting.md
      - words.md
  - Your code:
      - own-code.md
      - recipes.md
      - tasks.md
      - guarantees.md
      - secrets.md
  - Data:
      - data.md
      - splits.md
      - large-data.md
  - Running:
      - resuming.md
      - ranks.md
      - debugging.md
      - inference.md
  - Studies:
      - sweeps.md
      - results.md
      - forks.md
      - width-transfer.md
  - Reference:
      - configuration.md
      - api.md
      - performance.md
      - architecture.md
      - changelog.md
