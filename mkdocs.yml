site_name: cryobench
hooks: [scripts/site_hooks.py]
theme:
  name: material
  # Web fonts would come from another host.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
plugins:
  - search:
      # So that batch_size finds train.batch_size.
      separator: '[\s\-,:=\[\]()"/]+|\.(?!\d)|&[lg]t;'
  - offline
extra:
  # Or the offline plugin loads its own copy from another host.
  polyfills: [assets/iframe-worker.js]
extra_css: [assets/site.css]
extra_javascript: [assets/site.js]
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # As on GitHub, so that one anchor works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorials: [imagery-to-map.md, few-labels.md, add-an-encoder.md, kubeflow.md]
  - Guides:
      - running.md
      - data.md
      - labels.md
      - products.md
      - audit.md
      - encoders.md
      - best.md
      - report.md
      - maps.md
      - areas.md
      - series.md
      - notebooks.md
      - sharing.md
  - Methods: [protocol.md, metrics.md, reproduce-the-paper.md]
  - Results: [results.md]
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - reference/encoders.md
      - formats.md
      - glossary.md
      - CHANGELOG.md
  - Contributing: [CONTRIBUTING.md, architecture.md]
