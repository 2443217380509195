// Rspack's default numbers for modules are hashes of their names, and one name holds this folder's absolute path.
// Numbered in order, they are the same in every clone, so CI can compare its build with the committed one.
module.exports = { optimization: { moduleIds: 'natural' } };
