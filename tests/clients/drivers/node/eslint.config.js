module.exports = [require('@eslint/js').configs.recommended, { languageOptions: { sourceType: 'commonjs' } }];
