"use strict";(self.rspackChunkraykernels=self.rspackChunkraykernels||[]).push([[700],{21(r,e,t){var o=t(22),a=t.n(o),n=t(23),i=(t.n(n))()(a());i.push([r.id,`.rk-Faint {
  color: var(--jp-ui-font-color2);
}

.rk-Problem {
  color: var(--jp-error-color1);
}

.rk-State {
  white-space: nowrap;
}

.rk-State::before {
  content: '';
  display: inline-block;
  box-sizing: border-box;
  width: 9px;
  height: 9px;
  margin-right: 5px;
  border: 2px solid var(--rk-state, var(--jp-warn-color1));
  border-radius: 50%;
  background: var(--rk-fill, var(--rk-state, transparent));
}

.rk-State[data-state='idle'] {
  --rk-state: var(--jp-success-color1);
}

.rk-State[data-state='busy'] {
  --rk-state: var(--jp-brand-color1);
}

.rk-State[data-state='parked'] {
  --rk-state: var(--jp-success-color1);
  --rk-fill: transparent;
}

.rk-State:is([data-state='hibernated'], [data-state='stopped']) {
  --rk-state: var(--jp-ui-font-color2);
  --rk-fill: transparent;
}

.rk-State:is([data-state='dead'], [data-state='reconnecting'], [data-state='offline']) {
  --rk-state: var(--jp-error-color1);
}

.rk-Bar {
  display: block;
  height: 3px;
  background: var(--jp-layout-color3);
}

.rk-Bar > span {
  display: block;
  height: 100%;
  background: var(--jp-brand-color1);
  transition: width 0.3s;
}

button.rk-Action.jp-mod-styled {
  height: 24px;
  padding: 0 10px;
  border: var(--jp-border-width) solid var(--jp-border-color1);
  border-radius: var(--jp-border-radius);
  background: var(--jp-layout-color1);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
  line-height: 22px;
  letter-spacing: 0;
  white-space: nowrap;
  cursor: pointer;
}

button.rk-Action.jp-mod-styled:hover {
  background: var(--jp-layout-color2);
}

button.rk-Action.jp-mod-styled.jp-mod-accept {
  border-color: var(--jp-brand-color1);
  background: var(--jp-brand-color1);
  color: var(--jp-ui-inverse-font-color1);
}

:is(button.rk-Action.jp-mod-styled, .rk-Status, .rk-Panel a):focus-visible {
  outline: 2px solid var(--jp-brand-color1);
  outline-offset: 1px;
}

.rk-Reasons {
  margin: 0;
  padding: 0;
  list-style: none;
  overflow-wrap: anywhere;
}

/* The toolbar. Each part has a fixed width, so that figures which change move nothing. */

.rk-Toolbar {
  display: flex;
  align-items: center;
}

.rk-Status {
  display: flex;
  align-items: center;
  gap: 10px;
  height: 24px;
  padding: 0 6px;
  border: none;
  border-radius: var(--jp-border-radius);
  background: none;
  color: var(--jp-ui-font-color1);
  font: 12px / 15px var(--jp-ui-font-family);
  font-variant-numeric: tabular-nums;
  text-align: left;
  cursor: pointer;
}

.rk-Status:hover {
  background: var(--jp-layout-color2);
}

.rk-Status .rk-State {
  width: 98px;
  text-align: right;
}

.rk-Meter {
  width: 92px;
  overflow: hidden;
  white-space: nowrap;
  text-overflow: ellipsis;
}

.rk-Meter[data-resource='memory'] {
  width: 100px;
}

.rk-Meter[data-full='true'] .rk-Bar > span {
  background: var(--jp-error-color1);
}

/* A kernelspec's name states the size that the kernel started with, which a resize makes untrue. */

.rk-mod-ray .jp-Toolbar-kernelName .jp-ToolbarButtonComponent-label {
  font-size: 0;
}

.rk-mod-ray .jp-Toolbar-kernelName .jp-ToolbarButtonComponent-label::after {
  content: 'Ray';
  font-size: var(--jp-ui-font-size1);
}

@media (width < 760px) {
  .rk-Meter:not([data-resource='memory']) {
    display: none;
  }
}

/* The banner. */

.rk-Banner {
  display: flex;
  flex-wrap: wrap;
  align-items: center;
  gap: 4px 8px;
  box-sizing: border-box;
  min-height: 34px;
  padding: 4px 8px;
  border-bottom: var(--jp-border-width) solid var(--jp-border-color2);
  border-left: 4px solid var(--rk-level);
  background: color-mix(in srgb, var(--rk-level) 12%, var(--jp-layout-color1));
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);

  --rk-level: var(--jp-brand-color1);
}

.rk-Banner[data-level='warning'] {
  --rk-level: var(--jp-warn-color1);
}

.rk-Banner[data-level='error'] {
  --rk-level: var(--jp-error-color1);
}

.rk-BannerText {
  flex: 1 1 16em;
  max-height: 8em;
  overflow: auto;
  overflow-wrap: anywhere;
}

/* The dialogs. */

.rk-Dialog {
  max-width: 36em;
}

.rk-Size {
  display: grid;
  grid-template-columns: max-content 7.5em minmax(0, 19em);
  align-items: center;
  gap: 10px 12px;
  max-width: none;
  padding: 4px 2px;
}

.rk-Size input.jp-mod-styled {
  width: 100%;
}

.rk-Size > select {
  grid-column: 2 / -1;
  height: 28px;
  border: var(--jp-border-width) solid var(--jp-border-color1);
  background: var(--jp-input-background);
  color: var(--jp-ui-font-color1);
  font: inherit;
}

.rk-Size > p {
  grid-column: 1 / -1;
  width: 0;
  min-width: 100%;
  margin: 4px 0 0;
}

@media (width < 600px) {
  .rk-Size {
    grid-template-columns: max-content minmax(0, 1fr);
  }

  .rk-Size > span {
    grid-column: 2;
    margin-top: -6px;
  }
}

.jp-Dialog-body label.rk-Checkpoint {
  display: grid;
  grid-template-columns: max-content 1fr max-content;
  align-items: center;
  gap: 10px;
  padding: 4px 2px;
}

.rk-Checkpoint input[type='radio'] {
  width: auto;
  height: auto;
  margin: 0;
  appearance: auto;
}

/* The side panel. */

.rk-Panel {
  min-width: var(--jp-sidebar-min-width);
  overflow-y: auto;
  background: var(--jp-layout-color1);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
  overflow-wrap: anywhere;
}

.rk-Panel h3 {
  margin: 0 0 8px;
  padding: 8px 12px;
  overflow: hidden;
  background: var(--jp-layout-color2);
  font-size: var(--jp-ui-font-size1);
  font-weight: 600;
  white-space: nowrap;
  text-overflow: ellipsis;
}

.rk-Panel section > :not(h3),
.rk-Panel > .rk-Faint {
  margin: 8px 12px;
}

.rk-Panel > .rk-Banner {
  margin: 0;
}

.rk-Panel a {
  color: var(--jp-content-link-color);
  text-decoration: underline;
}

.rk-Row {
  display: flex;
  justify-content: space-between;
  gap: 8px;
  margin-bottom: 2px;
}

.rk-Kernel + .rk-Kernel {
  padding-top: 8px;
  border-top: var(--jp-border-width) solid var(--jp-border-color2);
}

.rk-Actions {
  display: flex;
  flex-wrap: wrap;
  gap: 6px;
  margin-top: 6px;
}

.rk-Actions input.jp-mod-styled {
  width: 7em;
  height: 24px;
}
`,""]),t.d(e,{},{A:i})},23(r){r.exports=function(r){var e=[];return e.toString=function(){return this.map(function(e){var t="",o=void 0!==e[5];return e[4]&&(t+="@supports (".concat(e[4],") {")),e[2]&&(t+="@media ".concat(e[2]," {")),o&&(t+="@layer".concat(e[5].length>0?" ".concat(e[5]):""," {")),t+=r(e),o&&(t+="}"),e[2]&&(t+="}"),e[4]&&(t+="}"),t}).join("")},e.i=function(r,t,o,a,n){"string"==typeof r&&(r=[[null,r,void 0]]);var i={};if(o)for(var l=0;l<this.length;l++){var p=this[l][0];null!=p&&(i[p]=!0)}for(var s=0;s<r.length;s++){var c=[].concat(r[s]);o&&i[c[0]]||(void 0!==n&&(void 0===c[5]||(c[1]="@layer".concat(c[5].length>0?" ".concat(c[5]):""," {").concat(c[1],"}")),c[5]=n),t&&(c[2]&&(c[1]="@media ".concat(c[2]," {").concat(c[1],"}")),c[2]=t),a&&(c[4]?(c[1]="@supports (".concat(c[4],") {").concat(c[1],"}"),c[4]=a):c[4]="".concat(a)),e.push(c))}},e}},22(r){r.exports=function(r){return r[1]}},15(r){var e=[];function t(r){for(var t=-1,o=0;o<e.length;o++)if(e[o].identifier===r){t=o;break}return t}function o(r,o){for(var a={},n=[],i=0;i<r.length;i++){var l=r[i],p=o.base?l[0]+o.base:l[0],s=a[p]||0,c="".concat(p," ").concat(s);a[p]=s+1;var d=t(c),u={css:l[1],media:l[2],sourceMap:l[3],supports:l[4],layer:l[5]};if(-1!==d)e[d].references++,e[d].updater(u);else{var v=function(r,e){var t=e.domAPI(e);return t.update(r),function(e){e?(e.css!==r.css||e.media!==r.media||e.sourceMap!==r.sourceMap||e.supports!==r.supports||e.layer!==r.layer)&&t.update(r=e):t.remove()}}(u,o);o.byIndex=i,e.splice(i,0,{identifier:c,updater:v,references:1})}n.push(c)}return n}r.exports=function(r,a){var n=o(r=r||[],a=a||{});return function(r){r=r||[];for(var i=0;i<n.length;i++){var l=t(n[i]);e[l].references--}for(var p=o(r,a),s=0;s<n.length;s++){var c=t(n[s]);0===e[c].references&&(e[c].updater(),e.splice(c,1))}n=p}}},17(r){var e={};r.exports=function(r,t){var o=function(r){if(void 0===e[r]){var t=document.querySelector(r);if(window.HTMLIFrameElement&&t instanceof window.HTMLIFrameElement)try{t=t.contentDocument.head}catch(r){t=null}e[r]=t}return e[r]}(r);if(!o)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");o.appendChild(t)}},19(r){r.exports=function(r){var e=document.createElement("style");return r.setAttributes(e,r.attributes),r.insert(e,r.options),e}},18(r,e,t){r.exports=function(r){var e=t.nc;e&&r.setAttribute("nonce",e)}},16(r){r.exports=function(r){if("u"<typeof document)return{update:function(){},remove:function(){}};var e=r.insertStyleElement(r);return{update:function(t){var o,a,n;o="",t.supports&&(o+="@supports (".concat(t.supports,") {")),t.media&&(o+="@media ".concat(t.media," {")),(a=void 0!==t.layer)&&(o+="@layer".concat(t.layer.length>0?" ".concat(t.layer):""," {")),o+=t.css,a&&(o+="}"),t.media&&(o+="}"),t.supports&&(o+="}"),(n=t.sourceMap)&&"u">typeof btoa&&(o+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(n))))," */")),r.styleTagTransform(o,e,r.options)},remove:function(){var r;null===(r=e).parentNode||r.parentNode.removeChild(r)}}}},20(r){r.exports=function(r,e){if(e.styleSheet)e.styleSheet.cssText=r;else{for(;e.firstChild;)e.removeChild(e.firstChild);e.appendChild(document.createTextNode(r))}}},14(r,e,t){var o=t(15),a=t.n(o),n=t(16),i=t.n(n),l=t(17),p=t.n(l),s=t(18),c=t.n(s),d=t(19),u=t.n(d),v=t(20),f=t.n(v),h=t(21),m={};m.styleTagTransform=f(),m.setAttributes=c(),m.insert=p().bind(null,"head"),m.domAPI=i(),m.insertStyleElement=u(),a()(h.A,m),h.A&&h.A.locals&&h.A.locals}}]);