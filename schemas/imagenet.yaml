# yaml-language-server: $schema=schema.schema.json
# Class folders of images, under the keys that ImageNet's TFRecords have. Labels start at 0.
features:
  image/encoded: {type: large_binary, from: data, required: true}
  image/format: {type: string, from: format, required: true}
  image/filename: {type: string, from: path, required: true}
  image/height: {type: int64, from: height, required: true}
  image/width: {type: int64, from: width, required: true}
  image/class/label: {type: int64, from: label, required: true}
  image/class/synset: {type: string, from: label_name, required: true}
  image/class/text: {type: string, from: label_name, required: true}
