source: null
