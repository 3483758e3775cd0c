billing: ''
shipping: ''
quality: ''
other: None of the rest
