# yaml-language-server: $schema=schema.schema.json
# Columns renamed, cast and filled. `note` is not named, so it is left out.
features:
  id: {type: string, required: true}
  city: {type: string, from: City Name}
  listed: {type: date, format: "%d/%m/%Y"}
  price: float64
  rooms: {type: int32, fill: 0}
  age: {type: int32, default: -1}
  sold: {type: bool, required: true}
