find_file(ISOBIT_CHART_JS chart.min.js REQUIRED PATHS /usr/share/javascript/chart.js
          DOC "Chart.js 3, which the report carries. Debian's package is libjs-chart.js.")
isobit_embed(isobit_dashboard chart_library "${ISOBIT_CHART_JS}")
isobit_embed(isobit_dashboard report_page page/*)
